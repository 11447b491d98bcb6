# The CUDA toolkit, for the engines that compile kernels with nvcc as they run. It is copied out of NVIDIA's image,
# which has no Python, so that these environments share their base and torch with all others.
ARG PARENT
ARG TOOLKIT
FROM ${TOOLKIT} AS toolkit
# It holds a driver's library, which would hide the host's own.
RUN rm -rf /usr/local/cuda/compat
FROM ${PARENT}
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV CUDA_HOME=/usr/local/cuda
