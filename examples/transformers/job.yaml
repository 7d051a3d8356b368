# From this folder: steadystep run job.yaml --output /tmp/transformers --resize 10:2,20:4,30:2
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: transformers
spec:
  replicas: 1
  gpusPerReplica: 0
  resizeStrategy: Relaunch
  batch: {globalSize: 18, maxMicroSize: 4}
  duration: {steps: 48}
  learningRate: {schedule: Linear, peak: 3e-3, warmupFraction: 0.1}
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
