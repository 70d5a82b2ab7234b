FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /tmp/agla/
COPY agla_vllm /tmp/agla/agla_vllm
COPY patches /tmp/agla/patches
RUN python3 -m pip install --no-cache-dir "/tmp/agla[ray]" && rm -r /tmp/agla
