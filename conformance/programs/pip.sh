# pip installs a wheel into a virtual environment.
python3 -m venv --without-pip env
python3 -m pip --python env/bin/python install --quiet --no-index --find-links /opt/wheels six >&2
env/bin/python -c 'import six; print(six.__version__)'
