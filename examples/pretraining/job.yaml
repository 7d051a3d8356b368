# From this folder: steadystep run job.yaml --output /tmp/pretraining --resize 10:3,20:2
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: pretraining
spec:
  replicas: 1
  gpusPerReplica: 0
  batch:
    globalSize: 30
    maxMicroSize: 10
  duration: {steps: 40}  # a mixture has no epochs
  learningRate:
    schedule: Cosine
    peak: 1e-2
    warmupSteps: 5
  reproducibility: Bitwise
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
