# From this folder: steadystep run job.yaml --output /tmp/embeddings --resize 5:3,10:2
# It needs the extra `transformers`, and downloads a model of 90 MB.
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: embeddings
spec:
  gpusPerReplica: 0
  batch: {globalSize: 48, maxMicroSize: 16, dropLast: true}
  duration: {steps: 20}
  learningRate: {schedule: Linear, peak: 2e-4, warmupSteps: 2}
  reproducibility: Bitwise
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]
