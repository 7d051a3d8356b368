apiVersion: v1
kind: Service
metadata:
  name: {{ include "steadystep.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "steadystep.labels" . | nindent 4 }}
spec:
  selector: {{- include "steadystep.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "steadystep.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.serviceMonitor.labels (include "steadystep.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "steadystep.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # A job's series carry its own namespace, which the operator's must not replace.
      honorLabels: true
{{- end }}
