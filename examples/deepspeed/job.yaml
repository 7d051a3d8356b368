# From this folder: steadystep run job.yaml --output /tmp/deepspeed
# Stop it with Ctrl-C, set replicas to 3, and run it again.
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: deepspeed
spec:
  replicas: 2
  gpusPerReplica: 0
  resizeStrategy: Recreate
  batch: {globalSize: 48, maxMicroSize: 8}
  duration: {steps: 1000}
  learningRate: {schedule: Cosine, peak: 1e-2, warmupSteps: 4}
  template:
    spec:
      containers:
        - name: trainer
          # On a cluster, add an image that has this script. With several GPUs in a pod, start it with torchrun.
          command: [python, train.py, --save-every=100]
