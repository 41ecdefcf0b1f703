export default { esbuild: { jsx: "automatic" }, server: { proxy: { "/chat": "http://127.0.0.1:8000" } } };
