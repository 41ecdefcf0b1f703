// The proxy keeps the page's Host header, so that the gateway sees one origin.
export default { esbuild: { jsx: "automatic" }, server: { proxy: { "/chat": { target: "http://127.0.0.1:8000" } } } };
