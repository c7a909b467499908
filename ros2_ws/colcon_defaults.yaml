# The one package of this workspace is the repository around it.
build: {base-paths: [..]}
list: {base-paths: [..]}
