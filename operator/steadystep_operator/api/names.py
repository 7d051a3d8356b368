"""The names of the resource and its labels, and the shapes of Kubernetes' names."""

GROUP = "steadystep.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"
JOB_LABEL = f"{GROUP}/job"
CODE_CONTAINER = "steadystep-code"  # the init container that `steadystep submit` adds
PRODUCT_LABEL = "nvidia.com/gpu.product"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
MAX_NAME_LENGTH = 63  # a job's name is the value of a label

# Without anchors or groups that capture, and valid in Python and in RE2.
DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_SUBDOMAIN_PART = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"  # Kubernetes limits only the length of the whole
DNS_SUBDOMAIN = rf"{_SUBDOMAIN_PART}(?:\.{_SUBDOMAIN_PART})*"
LABEL_VALUE = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = rf"(?:{DNS_SUBDOMAIN}/)?{LABEL_VALUE}"
CODE_ANNOTATION = f"{GROUP}/code"  # of the pods of a job that was submitted with a folder: its archive's digest
