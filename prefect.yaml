# Deployments for a work pool, whose workers have shardflow installed and can read the config.
#   prefect work-pool create shardflow --type process
#   SOURCE=s3://training DESTINATION=s3://models prefect deploy --all
#   prefect worker start --pool shardflow
# Prefect keeps the schedule and the trigger here, so a config's own `schedule` and `trigger` are not used.
name: shardflow

# Nothing is pulled. For a Docker or Kubernetes pool, name the image's folder that holds configs/.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

definitions:
  pool: &pool
    name: shardflow
    job_variables:
      env:
        SOURCE: "{{ $SOURCE }}"
        DESTINATION: "{{ $DESTINATION }}"

deployments:
  - name: nightly
    entrypoint: shardflow.flows.deployment.from_config
    parameters:
      config: configs/nightly.yaml
    schedules:
      - cron: 0 2 * * *
        timezone: Europe/Berlin
    work_pool: *pool

  - name: on_save
    entrypoint: shardflow.flows.deployment.from_config
    parameters:
      config: configs/on_save.yaml
    triggers:
      - expect: [shardflow.checkpoint.saved]
        match:
          prefect.resource.id: "{{ $SOURCE }}/*"
        for_each: [prefect.resource.id]
        parameters:
          source: "{{ event.resource.id }}"
    work_pool: *pool
