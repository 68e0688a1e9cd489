#!/bin/sh
# The hook that Spark gives a pod when decommissioning is on. It tells the executor, and waits.
main=$(cat /tmp/main.pid)
kill -s PWR "$main"
while [ -e "/proc/$main" ]; do sleep 0.2; done
