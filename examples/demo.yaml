# What `make demo` runs: the bundled trainer, with dropout, giving the same bits at any size.
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: demo
spec:
  replicas: 1
  gpusPerReplica: 0  # on the CPU, so that three replicas fit any machine
  batch:
    globalSize: 32
    maxMicroSize: 8
  duration: {steps: 240}
  learningRate:
    schedule: Cosine
    peak: 5e-3
    final: 5e-4
    warmupSteps: 20
  reproducibility: Bitwise
  template:
    spec:
      containers:
        - name: trainer
          command: [python, -m, steadystep.workloads.gpt, --dropout, "0.1", --eval-every, "80"]
