# From this folder: steadystep run job.yaml --output /tmp/lightning --resize 10:2,20:4,30:2
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: lightning
spec:
  replicas: 1
  gpusPerReplica: 0
  resizeStrategy: Relaunch
  batch: {globalSize: 50, maxMicroSize: 12}
  duration: {epochs: 4}  # the schedule is the script's own
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]  # on a cluster, add an image that has this script
