apiVersion: v2
name: steadystep
description: "Elastic GPU training on Kubernetes: resize the job, not the experiment."
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
