// /openapi.json needs the key, so the page asks for one before Swagger UI starts.
const form = document.querySelector("form");
const field = form.querySelector("input");

async function readSpec(key) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch("openapi.json", { headers });
  if (response.status === 401) {
    throw new Error(key ? "That key is not accepted." : "This server needs an API key.");
  }
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function show(key) {
  try {
    const spec = await readSpec(key);
    // Only the browser knows the address through proxies and the router.
    spec.servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];
    form.hidden = true;
    const viewer = SwaggerUIBundle({
      spec,
      domNode: document.querySelector("main"),
      validatorUrl: null,
      onComplete: () => key && viewer.preauthorizeApiKey("bearer", key),
    });
  } catch (error) {
    form.querySelector("p").textContent = error.message;
    form.hidden = false;
    field.focus();
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  show(field.value.trim());
});
show("");
