# From this folder: steadystep run job.yaml --output /tmp/diffusers --resize 8:3,16:2
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: diffusers
spec:
  replicas: 1
  gpusPerReplica: 0
  resizeStrategy: Relaunch
  batch: {globalSize: 20, maxMicroSize: 8}
  duration: {epochs: 4}
  learningRate: {schedule: Cosine, peak: 1e-2, warmupSteps: 4}
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
