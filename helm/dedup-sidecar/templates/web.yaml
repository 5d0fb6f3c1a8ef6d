{{- $web := .Values.web }}
{{- if $web.enabled }}
{{- if not (include "dedup-sidecar.hasServers" .) }}{{ fail "web has no servers to ask; set overlay, or another mode" }}{{ end }}
{{- if not .Values.adminToken.enabled }}{{ fail "web needs the admin token to ask the servers; set adminToken.enabled" }}{{ end }}
{{- $name := include "dedup-sidecar.fullname" . }}
{{- $labels := include "dedup-sidecar.releaseLabels" . | fromYaml | merge (dict "app.kubernetes.io/component" "web") }}
{{- $everywhere := ternary "[::]" "0.0.0.0" (eq .Values.listen.ipFamily "IPv6") }}
{{- /* Only the archive image has pyarrow, which reads the compacted hours. A bucket may have them from anyone. */}}
{{- $readsParquet := include "dedup-sidecar.bucket" . }}
apiVersion: apps/v1
kind: Deployment
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-web") }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      {{- include "dedup-sidecar.podOptions" . | nindent 6 }}
      containers:
        - name: web
          image: {{ include (empty $readsParquet | ternary "dedup-sidecar.image" "dedup-sidecar.archiveImage") . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sidecar, web]
          args:
            - --listen={{ $everywhere }}:8080
            - --servers=http://{{ $name }}-servers.{{ .Release.Namespace }}.svc:{{ int .Values.listen.admin.port }}
          {{- include "dedup-sidecar.variables" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $web.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "dedup-sidecar.fileMounts" . | nindent 12 }}
      volumes:
        {{- include "dedup-sidecar.configVolumes" . | nindent 8 }}
        {{- include "dedup-sidecar.otherFileVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-web") }}
spec:
  selector: {{- toYaml $labels | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- if $web.ingress.enabled }}
{{- $host := required "web.ingress.host must name the page's host" $web.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-web" "annotations" $web.ingress.annotations) }}
spec:
  {{- with $web.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- /* Readers send tokens, so there is always TLS. With no Secret, the controller uses its default certificate. */}}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with $web.ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: "{{ $name }}-web", port: {name: http}}
{{- end }}
{{- end }}
