{{- /* A template, since Helm never upgrades what is in crds/. Kept at uninstall, since every job would go with it. */ -}}
{{- $crd := .Files.Get "files/trainingjobs.steadystep.dev.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- $_ := set $crd.metadata "labels" (include "steadystep.labels" . | fromYaml) }}
{{- toYaml $crd }}
