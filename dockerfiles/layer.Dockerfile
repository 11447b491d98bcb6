# One layer of packages: torch, the engine, or the rest. uv unpacks the wheels on the host, so that every
# image shares one download cache and a build needs neither the network nor credentials.
ARG PARENT
FROM ${PARENT}
COPY site/ /opt/env/site/
