# The runtime image: the operator, the router, and the connector package that engine pods copy from it.
# The base needs Python 3.11 or later, with its venv module.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY connector connector
COPY crds crds
COPY operator operator
COPY router router
COPY simulator simulator
# The first venv's pip fills the second, so the image carries neither pip nor the build backend.
RUN python3 -m venv /tools \
    && /tools/bin/pip install --constraint constraints.txt hatchling \
    && /tools/bin/hatchling build --target wheel \
    && python3 -m venv --without-pip /opt/epd \
    && /tools/bin/pip --python /opt/epd/bin/python install --constraint constraints.txt dist/*.whl
# Every engine's node pulls this image, and only `epd plan --plot` needs these.
RUN /tools/bin/pip --python /opt/epd/bin/python uninstall --yes matplotlib contourpy fonttools kiwisolver numpy

FROM ${BASE_IMAGE}
COPY --from=build /opt/epd /opt/epd
ENV PATH=/opt/epd/bin:${PATH} PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["python3", "-m", "epd_operator.controller", "--help"]
