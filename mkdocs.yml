# Zensical reads this file. `make docs` first copies the pages to docs_dir: see docs/build_site.py.
site_name: Tercet
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
not_in_nav: /repository/
extra_css: [site.css]
theme:
  font: false # Nothing is loaded from another host.
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # `open_runtime` and others describe the keywords of their `**options`.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
nav:
  - Home: index.md
  - Learn:
      - Tutorial: tutorial.md
      - Sessions: sessions.md
      - Tools: tools.md
      - Permissions: permissions.md
      - Guarantees: guarantees.md
      - Waiting: waiting.md
      - Subagents: subagents.md
      - Models: models.md
      - Budgets: budgets.md
      - History: history.md
      - Context: context.md
      - Hooks: hooks.md
      - Built-in tools: builtin-tools.md
      - MCP: mcp.md
      - Testing: testing.md
      - Recipes: recipes.md
  - Serve:
      - asyncio and ASGI: asyncio-and-asgi.md
      - Users: users.md
      - Tenants: tenants.md
      - Front ends: front-ends.md
      - Feed: feed.md
      - Deployment: deployment.md
      - Cluster: cluster.md
      - Backups: backups.md
      - Observability: observability.md
  - Reference:
      - Python API:
          - Modules: api/index.md
          - api/tercet.md
          - api/blocking.md
          - api/testing.md
          - api/actors.md
      - Configuration: configuration.md
      - Command line: command-line.md
      - Protocol: protocol.md
      - Events: events.md
      - Performance: performance.md
      - Actors: actors.md
