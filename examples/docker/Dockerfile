# One image for server and device. Build it from the repository's root.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python -m venv /opt/env \
    && /opt/env/bin/pip install --no-cache-dir uv \
    && /opt/env/bin/uv pip install --no-cache --compile-bytecode --python /opt/env/bin/python \
        --torch-backend cpu torch==2.9.1 /source \
    && rm -r /source \
    && useradd --create-home --uid 1000 fewfed
ENV PATH=/opt/env/bin:$PATH
USER fewfed
WORKDIR /home/fewfed
RUN mkdir kits
ENTRYPOINT ["tini", "--"]
