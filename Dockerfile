# Two images: `--target operator` and `--target trainer`. docs/install.md says how to build them.
ARG OPERATOR_BASE=docker.io/library/python:3.12-slim
ARG TRAINER_BASE=docker.io/nvidia/cuda:13.0.1-base-ubuntu24.04

# The dependencies get layers of their own, which only a change to these lists builds again.
FROM ${OPERATOR_BASE} AS requirements
COPY pyproject.toml constraints.txt /requirements/
WORKDIR /requirements
RUN for extra in operator trainer corpora transformers; do \
        python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['$extra'], sep='\n')" >"$extra.txt" || exit; \
    done


FROM ${OPERATOR_BASE} AS operator-dependencies
ENV PATH=/opt/steadystep/bin:$PATH
COPY --from=requirements /requirements/operator.txt /requirements/constraints.txt /opt/requirements/
RUN python3 -m venv /opt/steadystep \
    && pip install --no-cache-dir -r /opt/requirements/operator.txt -c /opt/requirements/constraints.txt


FROM ${TRAINER_BASE} AS trainer-dependencies
ENV PATH=/opt/steadystep/bin:$PATH
# torch.compile builds its kernels' launchers as it runs. Without the RDMA libraries, NCCL falls back on TCP.
ARG TRAINER_PACKAGES="g++ libibverbs1 ibverbs-providers ibverbs-utils librdmacm1"
# NVIDIA's images come without Python. A base that has no apt must bring all of this itself.
RUN python3 -c "import ensurepip, os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')" 2>/dev/null \
        || missing="python3 python3-venv python3-dev"; \
    for package in $TRAINER_PACKAGES; do dpkg -s "$package" >/dev/null 2>&1 || missing="$missing $package"; done; \
    if [ -n "$missing" ] && command -v apt-get >/dev/null; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing \
        && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=requirements /requirements/trainer.txt /requirements/corpora.txt /requirements/transformers.txt \
    /requirements/constraints.txt /opt/requirements/
# A pip index that has torch built for another CUDA. Only torch and what it needs come from there.
ARG TORCH_INDEX_URL=""
RUN python3 -m venv /opt/steadystep \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --index-url "$TORCH_INDEX_URL" torch -c /opt/requirements/constraints.txt; \
    fi \
    && pip install --no-cache-dir -r /opt/requirements/trainer.txt -r /opt/requirements/corpora.txt \
        -r /opt/requirements/transformers.txt -c /opt/requirements/constraints.txt


FROM operator-dependencies AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY operator /source/operator
COPY trainer /source/trainer
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source


FROM operator-dependencies AS operator
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-cache-dir --no-deps /opt/wheel/*.whl
ENV USER=steadystep HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080
CMD ["steadystep", "operator"]


FROM trainer-dependencies AS trainer
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-cache-dir --no-deps /opt/wheel/*.whl
# A pod may run under any uid, with no passwd entry and no home. torch asks for the user's name, and caches under both.
ENV USER=steadystep HOME=/tmp XDG_CACHE_HOME=/tmp/.cache PYTHONUNBUFFERED=1
USER 65532:65532
WORKDIR /tmp
CMD ["python", "-m", "steadystep.workloads.gpt"]
