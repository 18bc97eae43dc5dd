# The agent and the commands that need no torch. From the repository's root:
#   docker build --file deploy/Dockerfile --tag flashckpt-agent:0.1.0 .
FROM python:3.12-slim AS build
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md deploy/without_torch.py ./
COPY proto proto
COPY agent agent
COPY client client
RUN python -m venv /opt/flashckpt \
 && python without_torch.py $EXTRAS > requirements.txt \
 && /opt/flashckpt/bin/pip install --no-cache-dir --requirement requirements.txt \
 && /opt/flashckpt/bin/pip install --no-cache-dir --no-deps .

FROM python:3.12-slim
COPY --from=build /opt/flashckpt /opt/flashckpt
ENV PATH=/opt/flashckpt/bin:$PATH
# Run it as the user who trains: the agent serves no other.
USER 1000:1000
HEALTHCHECK --interval=30s --timeout=10s CMD ["flashckpt", "status"]
ENTRYPOINT ["flashckpt"]
CMD ["agent", "--take-over"]
