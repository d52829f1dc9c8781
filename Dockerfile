# Not Alpine: the CEL library has no musl build.
FROM python:3.12-slim AS build
WORKDIR /src
COPY requirements.txt .
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --require-hashes -r requirements.txt
COPY pyproject.toml README.md ./
COPY manifests/chart/Chart.yaml manifests/chart/
COPY policy policy
COPY extender extender
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps .

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER 65532:65532
EXPOSE 8889
ENTRYPOINT ["dra-extender"]
CMD ["serve"]
