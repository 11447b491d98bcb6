ARG BASE
FROM ${BASE}
ARG REQUIREMENTS
ARG PIP_INDEX_URL
COPY certificates.pem /
RUN python3 -m venv /opt/env && /opt/env/bin/pip install --no-cache-dir --cert /certificates.pem ${REQUIREMENTS}
