# Teaches a chat model a help desk's way of answering, from made-up chats.
# From this folder: steadystep run job.yaml --output /tmp/chat --resize 3:3,6:2
# It needs the extra `transformers`, and downloads a model of 270 MB.
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: chat
spec:
  gpusPerReplica: 0
  batch: {globalSize: 6, maxMicroSize: 2}
  duration: {steps: 12}
  learningRate: {schedule: Linear, peak: 0.001, warmupSteps: 1}
  reproducibility: Bitwise
  template:
    spec:
      containers:
        - name: trainer
          command: [python, -m, steadystep.workloads.gpt]
          args: [--model, HuggingFaceTB/SmolLM2-135M-Instruct, --lora, --data, chats.jsonl]
