- id: moeconf
  name: moeconf validate
  description: Check Megatron-style configs. Set `files` to where yours are kept.
  entry: moeconf validate --skip-unrelated
  language: python
  files: (^|/)configs?/.*\.ya?ml$
  require_serial: true
