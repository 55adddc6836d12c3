# An image for data analysis in sandkit's interpreter. docs/guide/interpreter.md says how to build and use it.
ARG BASE=python:3.13-slim
FROM $BASE
USER root

# Debian's packages, which are installed only if one is missing. Add r-cran-irkernel for cells in R.
ARG SYSTEM_PACKAGES="curl iproute2 procps sudo"
RUN dpkg --status $SYSTEM_PACKAGES >/dev/null 2>&1 || { \
        apt-get update && apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES && rm -r /var/lib/apt/lists; }

# As in E2B's images, the user `user` has sudo, and what it installs with pip is there for every user.
RUN { id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user; } \
    && mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/user \
    && chown --recursive user /usr/local
USER user
WORKDIR /home/user

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Set either of these to install from a mirror.
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
COPY --chown=user requirements.txt /usr/local/share/requirements.txt
RUN python3 -m pip install --requirement /usr/local/share/requirements.txt \
    && python3 -m bash_kernel.install --prefix /usr/local

# matplotlib indexes the fonts when a user first imports it, which would slow every sandbox's first chart.
RUN python3 -c "import matplotlib.pyplot"
USER root
RUN python3 -c "import matplotlib.pyplot"
USER user
