{{- $policy := .Values.networkPolicy }}
{{- if and $policy.enabled (include "dedup-sidecar.kind" .) }}
{{- if and (ne .Values.service.type "ClusterIP") (eq (toJson $policy.from) `[{"podSelector":{}}]`) }}
{{- fail (printf "service.type is %s, but only pods of this namespace may send; list your senders in networkPolicy.from, such as [{ipBlock: {cidr: 10.0.0.0/16}}]" .Values.service.type) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels: {{- include "dedup-sidecar.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - from: {{- toYaml $policy.from | nindent 8 }}
      ports:
        {{- range include "dedup-sidecar.ports" . | fromYaml }}
        - {port: {{ int . }}, protocol: TCP}
        {{- end }}
    - from: {{- toYaml $policy.metricsFrom | nindent 8 }}
        {{- /* The web page, and a command in one server's pod, ask every server. */}}
        - podSelector:
            matchLabels: {{- include "dedup-sidecar.releaseLabels" . | nindent 14 }}
      ports:
        - {port: {{ int .Values.listen.admin.port }}, protocol: TCP}
  {{- with $policy.egress }}
  egress: {{- toYaml . | nindent 4 }}
    {{- if include "dedup-sidecar.bucket" $ }}
    {{- if not $policy.bucketEgress }}
    {{- fail "networkPolicy.egress may cut the pods off from retain.url; put the rules that reach the bucket in networkPolicy.bucketEgress, such as [{ports: [{port: 443}]}]" }}
    {{- end }}
    {{- toYaml $policy.bucketEgress | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
