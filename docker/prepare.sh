#!/bin/sh
# Docker makes missing folders and new volumes as root. This hands them over, and is all that runs as root.
set -eu
owner=$(stat -c %u:%g "$0")  # whoever owns the checkout

# The RUN's folder is the host user's, who can so delete what the server writes there through its group.
chown "$owner" /runs
chown "${owner%:*}:fedtier" /runs/compose
chmod 775 /runs/compose

chown fedtier:fedtier /nodes/*
