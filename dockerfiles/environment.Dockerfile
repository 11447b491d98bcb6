# An empty virtual environment on the base image. Every layer of packages goes on top of this one.
ARG PARENT
FROM ${PARENT}
# The layers inherit it. Labelling each would add a step, and some storage drivers walk every file at each step.
LABEL lora-parity=image
RUN python3 -m venv --without-pip /opt/env \
    && packages="$(/opt/env/bin/python -c 'import site; print(site.getsitepackages()[0])')" \
    && mv "$packages" /opt/env/site && ln -s /opt/env/site "$packages"
