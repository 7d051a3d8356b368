# From this folder: steadystep run job.yaml --output /tmp/migration --resize 30:3
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: migration
spec:
  replicas: 2
  gpusPerReplica: 0
  batch: {globalSize: 64}
  duration: {epochs: 5}
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
