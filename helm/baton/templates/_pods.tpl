{{/*
What pods have in common.
*/}}

{{/* The head of every pod's spec. Takes (list $ VALUES), where VALUES says where the pod runs. */}}
{{- define "baton.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
# A Service named baton would otherwise set BATON_PORT.
enableServiceLinks: false
securityContext:
  {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with $value }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The rest are for gateways and workers, and take (list $ ROLE). */}}

{{- define "baton.podMetadata" -}}
{{- $ := first . }}
{{- $values := get $.Values (last .) }}
{{- $secrets := list $.Values.nats.url }}
{{- if eq (last .) "gateway" }}
{{- $secrets = concat $secrets (list $.Values.redis.url $.Values.auth.apiKey) }}
{{- end -}}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  {{- with $values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
annotations:
  checksum/secret: {{ toJson $secrets | sha256sum | trunc 8 | quote }}
  {{- with $values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.rolePod" -}}
{{- $ := first . }}
{{- $values := get $.Values (last .) }}
{{- $settings := include "baton.settings" . | fromJson -}}
{{ include "baton.pod" (list $ $values) }}
{{- with $.Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
terminationGracePeriodSeconds: {{ get $settings "drain-timeout" | default 30 | ceil | int | add 20 }}
volumes:
  - name: models
    {{- $.Values.model.volume | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  - name: tmp
    emptyDir: {}
  {{- with $values.sharedMemory }}
  - name: shared-memory
    emptyDir: {medium: Memory, sizeLimit: {{ . }}}
  {{- end }}
  {{- with $.Values.auth.tlsSecret }}
  - name: tls
    secret: {secretName: {{ quote . }}}
  {{- end }}
  {{- if eq (last .) "gateway" }}
  {{- with $.Values.auth.keysSecret }}
  - name: keys
    secret: {secretName: {{ quote . }}}
  {{- end }}
  {{- else }}
  {{- with ($.Values.kvCache).volume }}
  - name: kv-cache
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with $.Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.roleContainer" -}}
{{- $ := first . -}}
securityContext:
  {{- toYaml $.Values.securityContext | nindent 2 }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: tmp, mountPath: /tmp}
  {{- if (get $.Values (last .)).sharedMemory }}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- end }}
  {{- if $.Values.auth.tlsSecret }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
  {{- if eq (last .) "gateway" }}
  {{- if $.Values.auth.keysSecret }}
  - {name: keys, mountPath: /keys, readOnly: true}
  {{- end }}
  {{- else if ($.Values.kvCache).volume }}
  - {name: kv-cache, mountPath: /kv-cache}
  {{- end }}
  {{- with $.Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  {{- include "baton.env" . | trim | nindent 2 }}
{{- end }}

{{/* How a Deployment scales and rolls. */}}
{{- define "baton.deployment" -}}
{{- $ := first . }}
{{- $values := get $.Values (last .) }}
{{- if not $values.autoscaling.enabled -}}
replicas: {{ $values.replicas }}
{{ end -}}
progressDeadlineSeconds: {{ add $.Values.model.loadSeconds 600 }}
strategy:
  type: RollingUpdate
  rollingUpdate:
    {{- toYaml $values.rollingUpdate | nindent 4 }}
{{- end }}
