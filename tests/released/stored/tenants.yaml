acme:
  keys: [sk-acme-1, sk-acme-2]
  adapters: [acme/*, shared/*]
  load: [acme/*]
  load_from: s3://acme/adapters
  pin: yes
  weight: 2
  max_requests: 200
beta:
  keys: 0123
  adapters: beta/*
  load: true
