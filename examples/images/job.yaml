# From this folder: steadystep run job.yaml --output /tmp/images --resize 10:3,20:2
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: images
spec:
  replicas: 1
  gpusPerReplica: 0
  batch:
    globalSize: 48
    maxMicroSize: 8
  duration: {epochs: 4}
  reproducibility: Bitwise
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
