# Build from the top of the repository: docker build -f deploy/docker/Dockerfile -t mailqueued .
FROM python:3.15-slim AS build
COPY pyproject.toml README.md mailqueued.py /src/
RUN python -m venv /opt/mailqueued && /opt/mailqueued/bin/pip install --no-cache-dir '/src[dkim]'

FROM python:3.15-slim
RUN groupadd --gid 10025 mailqueued \
    && useradd --uid 10025 --gid 10025 --no-create-home --home-dir /var/lib/mailqueued mailqueued \
    && install -d -m 0700 -o 10025 -g 10025 /var/lib/mailqueued /var/lib/mailqueued-private
COPY --from=build /opt/mailqueued /opt/mailqueued
COPY deploy/docker/mailqueued.toml /etc/mailqueued.toml
RUN chmod 0644 /etc/mailqueued.toml

# Everything is written to the volumes, so the root file system can be read-only. The second holds rotated OAuth
# tokens, apart from the queue, which may be shared with apps that insert rows.
ENV PATH=/opt/mailqueued/bin:$PATH PYTHONDONTWRITEBYTECODE=1 TMPDIR=/var/lib/mailqueued
VOLUME /var/lib/mailqueued /var/lib/mailqueued-private
USER 10025:10025
EXPOSE 2525 9625

HEALTHCHECK --interval=30s --timeout=10s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9625/healthz', timeout=5)"]
ENTRYPOINT ["mailqueued"]
CMD ["serve"]
