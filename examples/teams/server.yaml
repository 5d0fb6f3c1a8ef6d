# The platform team's file. Each other team has a file in tenants/.
listen:
  admin: {address: "127.0.0.1:9464"}
  forward:
    address: 127.0.0.1:24225
    to: {address: "127.0.0.1:24224", spool_after: 2s}
state: {dir: state}
tenant_from: $TAG[1]
tenants_dir: tenants
