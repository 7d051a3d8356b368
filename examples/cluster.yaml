# The bundled trainer on a cluster. Apply this, then: kubectl scale trainingjob gpt --replicas 4
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
spec:
  # Every pod mounts it. Add a storageClassName if the default class cannot do that.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpt
spec:
  replicas: 2
  gpusPerReplica: 1  # 0 on a cluster without GPUs
  batch:
    globalSize: 32
    maxMicroSize: 8
  duration: {steps: 1000}
  learningRate:
    schedule: Cosine
    peak: 1e-3
    final: 1e-4
    warmupSteps: 20
  checkpoint: {claimName: runs, everySteps: 200}
