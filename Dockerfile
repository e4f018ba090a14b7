FROM python:3.12-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv --without-pip /opt/rampgate

# Dependencies first, so that a change of source does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip --python /opt/rampgate install -r requirements.txt -c constraints.txt

COPY README.md ./
COPY controller controller
RUN pip --python /opt/rampgate install --no-deps .

FROM python:3.12-slim
COPY --from=build /opt/rampgate /opt/rampgate
# One thread for numpy, which would otherwise start one for each of the node's cores.
ENV PATH=/opt/rampgate/bin:$PATH PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1
# Nothing in the image belongs to this user, so any other will do.
USER 65532:65532
ENTRYPOINT ["rampgate"]
