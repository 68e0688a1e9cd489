# Process 1 of a container. As in Spark's images, the first argument says what to run.
role=$1
shift
case $role in
  driver)
    set -- spark-submit --deploy-mode client \
      --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "$@"
    ;;
  executor)
    options=()
    for ((at = 0; ; at++)); do
      name=SPARK_JAVA_OPT_$at
      [[ -v $name ]] || break
      options+=("${!name}")
    done
    set -- "$JAVA_HOME/bin/java" "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" \
      -cp "$SPARK_CONF_DIR:$SPARK_HOME/jars/*" \
      org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
      --app-id "$SPARK_APPLICATION_ID" --executor-id "$SPARK_EXECUTOR_ID" \
      --podName "$SPARK_EXECUTOR_POD_NAME" --hostname "$SPARK_EXECUTOR_POD_IP" \
      --driver-url "$SPARK_DRIVER_URL" --cores "$SPARK_EXECUTOR_CORES" \
      --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
    ;;
  *) set -- "$role" "$@" ;;
esac

# What tini does there: pass SIGTERM on, and end with the command's exit code.
env --default-signal "$@" &
main=$!
echo $main >/tmp/main.pid
trap 'kill $main; wait $main; exit' TERM
wait $main
