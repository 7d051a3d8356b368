{{- if .Values.aggregateRoles -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "steadystep.name" . }}-view
  labels:
    {{- include "steadystep.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [steadystep.dev]
    resources: [trainingjobs, trainingjobs/scale, trainingjobs/status]
    verbs: [get, list, watch]
---
# `edit` includes `view`, and `admin` includes both.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "steadystep.name" . }}-edit
  labels:
    {{- include "steadystep.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [steadystep.dev]
    resources: [trainingjobs]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [steadystep.dev]
    resources: [trainingjobs/scale]
    verbs: [update, patch]
{{- end }}
