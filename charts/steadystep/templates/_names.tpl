{{/* A Helm release's name has at most 53 characters, which leaves room for "-metrics". */}}
{{- define "steadystep.name" -}}
{{ contains "steadystep" .Release.Name | ternary .Release.Name (print .Release.Name "-steadystep") | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "steadystep.selector" -}}
app.kubernetes.io/name: steadystep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "steadystep.labels" -}}
{{ include "steadystep.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
