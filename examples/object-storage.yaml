# The job of cluster.yaml, with its output in a bucket in place of a volume claim. Name your bucket, and first:
#   kubectl create secret generic bucket --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpt
spec:
  replicas: 2
  gpusPerReplica: 1  # 0 on a cluster without GPUs
  batch:
    globalSize: 32
    maxMicroSize: 8
  duration: {steps: 1000}
  learningRate:
    schedule: Cosine
    peak: 1e-3
    final: 1e-4
    warmupSteps: 20
  checkpoint: {uri: "s3://runs/gpt", everySteps: 200}
  template:
    spec:
      containers:
        - name: trainer
          envFrom: [{secretRef: {name: bucket}}]
