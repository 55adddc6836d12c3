# uv installs a wheel, which it hard-links from its cache.
uv venv --quiet --offline env
uv pip install --quiet --offline --python env --no-index --find-links /opt/wheels six
env/bin/python -c 'import six; print(six.__version__)'
