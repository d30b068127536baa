from cuonnx.tools.cli import main

raise SystemExit(main())
