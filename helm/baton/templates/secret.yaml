{{- if not .Values.auth.existingSecret }}
{{- $name := include "baton.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $given := dict "api-key" .Values.auth.apiKey "admin-key" "" "probe-key" "" "mesh-secret" "" }}
{{- range $broker := list "nats" "redis" }}
{{- $values := get $.Values $broker }}
{{- $_ := set $given (print $broker ($values.enabled | ternary "-password" "-url")) $values.url }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "baton.labels" (list . "keys") | nindent 4 }}
data:
  {{- range $key, $value := $given }}
  {{ $key }}: {{ coalesce (b64enc $value) (get $kept $key) (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
