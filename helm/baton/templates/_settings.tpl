{{/*
Values become BATON_* variables. They stand in the pod's own spec, and not in a ConfigMap, so that
a container that restarts during an upgrade keeps the settings of its revision.
*/}}

{{/* A role's settings as JSON: the chart's, then `settings`, then the role's own. */}}
{{- define "baton.settings" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $values := get $.Values $role }}
{{- $settings := dict
  "model-path" $.Values.model.path
  "mesh-name" (print $.Release.Namespace "_" (include "baton.name" $))
}}
{{- if eq $role "gateway" }}
{{- $settings = merge $settings (dict "host" "0.0.0.0" "port" 8000 "grpc-port" 9000) }}
{{- if $.Values.auth.keysSecret }}
{{- $_ := set $settings "api-keys-file" "/keys/keys.yaml" }}
{{- end }}
{{- else }}
{{- $device := $.Values.gpu.enabled | ternary "cuda" "cpu" }}
{{- $settings = merge $settings (dict "port" 9000 "device" $device "tp-size" $values.ranks "nnodes" $values.nodes) }}
{{- if ($.Values.kvCache).volume }}
{{- $settings = merge $settings (dict "hicache-storage-backend" "file" "hicache-storage-dir" "/kv-cache") }}
{{- end }}
{{- if not (contains "prefill" (include "baton.roles" $)) }}
{{- $_ := set $settings "prefill-workers" 0 }}
{{- end }}
{{- end }}
{{- if $.Values.auth.tlsSecret }}
{{- range $name, $file := dict "tls-cert" "tls.crt" "tls-key" "tls.key" "tls-ca" "ca.crt" }}
{{- $_ := set $settings $name (print "/tls/" $file) }}
{{- end }}
{{- end }}
{{- range list $.Values.settings $values.settings }}
{{- range $name, $value := . }}
{{- $_ := set $settings $name $value }}
{{- end }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{- define "baton.env" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- range $name, $value := include "baton.settings" . | fromJson }}
{{- if not (kindIs "invalid" $value) }}
{{- /* Go would print a million as 1e+06, and Kubernetes would expand $(NAME). */}}
- name: BATON_{{ $name | upper | replace "-" "_" }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- include "baton.secretEnv" (list $ "BATON_MESH_SECRET" "mesh-secret") }}
{{- include "baton.brokerEnv" (list $ "nats" "nats://baton@%s:4222") }}
{{- if eq $role "gateway" }}
{{- include "baton.brokerEnv" (list $ "redis" "redis://%s:6379") }}
{{- include "baton.secretEnv" (list $ "CLIENT_KEYS" "api-key") }}
{{- include "baton.secretEnv" (list $ "PROBE_KEY" "probe-key") }}
- name: BATON_API_KEY
  value: $(CLIENT_KEYS) $(PROBE_KEY)
- name: BATON_ADMIN_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secretName" $ | quote }}, key: admin-key, optional: true}
{{- else }}
- name: BATON_HOST
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}
- name: HF_HOME
  value: /models/huggingface
- name: HOME  # for Triton's cache
  value: /tmp
{{- with concat $.Values.env (get $.Values $role).env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes (list $ VARIABLE KEY). */}}
{{- define "baton.secretEnv" }}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secretName" (first .) | quote }}, key: {{ last . }}}
{{- end }}

{{/*
Takes (list $ BROKER URL), where URL is that of the included server, with %s for its host. The
password goes beside the URL, since Kubernetes cannot escape it.
*/}}
{{- define "baton.brokerEnv" }}
{{- $ := first . }}
{{- $broker := index . 1 }}
{{- if (get $.Values $broker).enabled }}
{{- include "baton.secretEnv" (list $ (print "BATON_" (upper $broker) "_PASSWORD") (print $broker "-password")) }}
- name: BATON_{{ upper $broker }}_URL
  value: {{ printf (last .) (include "baton.componentName" (list $ $broker)) }}
{{- else }}
{{- include "baton.secretEnv" (list $ (print "BATON_" (upper $broker) "_URL") (print $broker "-url")) }}
{{- end }}
{{- end }}
