- id: moeconf
  name: moeconf validate
  description: Check Megatron jobs in shell scripts and YAML files, and pass over other files.
  entry: moeconf validate --skip-unrelated
  language: python
  files: \.(ya?ml|sh|bash|zsh|slurm|sbatch|sub)$
  exclude: (^|/)\.
  require_serial: true
