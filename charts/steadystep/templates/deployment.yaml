apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "steadystep.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "steadystep.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "steadystep.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "steadystep.labels" . | nindent 8 }}
      # Under Istio, the operator still reaches the agents directly.
      annotations: {{ toJson (merge (dict) (.Values.operator.podAnnotations | default dict) (dict "traffic.sidecar.istio.io/excludeOutboundPorts" "29470")) }}
    spec:
      serviceAccountName: {{ include "steadystep.name" . }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "steadystep.selector" . | nindent 20 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      {{- range $field, $value := pick .Values.operator "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ required "set operator.image to an image of the Dockerfile's `operator` target" .Values.operator.image | quote }}
          imagePullPolicy: {{ .Values.operator.imagePullPolicy }}
          command: [steadystep, operator]
          args:
            - --trainer-image={{ required "set trainer.image to an image of the Dockerfile's `trainer` target" .Values.trainer.image }}
            - --trainer-image-pull-policy={{ .Values.trainer.imagePullPolicy }}
            - --gpu-resource={{ .Values.gpuResource }}
            {{- with .Values.deviceClassName }}
            - --device-class={{ . }}
            {{- end }}
            {{- if .Values.allowCpuFallback }}
            - --allow-cpu-fallback
            {{- end }}
            {{- range .Values.topologyKeys }}
            - --topology-key={{ . }}
            {{- end }}
            - --lease={{ .Release.Namespace }}/{{ include "steadystep.name" . }}
            {{- if .Values.networkPolicy.enabled }}
            - --network-policy-peer={{ .Release.Namespace }}/app.kubernetes.io/instance={{ .Release.Name }}
            {{- end }}
            - --log-format={{ .Values.operator.logFormat | default "text" }}
            - --metrics-host=  # every address, IPv4 and IPv6
            - --metrics-port=8080
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.operator.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
