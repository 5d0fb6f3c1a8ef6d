# Access logs become one count a minute for each route and status. Server errors pass whole.
#
#   sidecar run -c rules.yaml --time-field time input.jsonl
#   sidecar test -c rules.yaml
tenants:
  default:
    rules:
      - type: aggregate
        name: requests
        fields: [route, status]
        keep: [time, route, status]
        count_field: count
        window: 60s
        when: {field: route, exists: true} # or all records with no route would become one count
        unless: {field: status, in: [500, 502, 503, 504]}
    tests:
      - name: a count leaves when its minute is over
        input:
          - {t: 0, record: {route: /cart, status: 200, ms: 12}}
          - {t: 30, record: {route: /cart, status: 200, ms: 15}}
          - {t: 70, record: {route: /cart, status: 500, ms: 900}}
        output:
          - {route: /cart, status: 200, count: 2}
          - {route: /cart, status: 500, ms: 900}
