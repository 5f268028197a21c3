FROM python:3.11-slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
WORKDIR /src

# On Linux, pip's default index has only the CUDA build, which is gigabytes larger.
COPY constraints.txt ./
RUN pip install -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

# The dependencies have a layer of their own, so that a change to the code rebuilds in seconds.
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt && pip install -c constraints.txt -r requirements.txt

COPY README.md LICENSE ./
COPY fedtier fedtier
RUN pip install --no-deps . \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home fedtier \
    && install -d -o fedtier -g fedtier -m 700 /state /fleet

USER 10001:10001
WORKDIR /
ENTRYPOINT ["fedtier"]
