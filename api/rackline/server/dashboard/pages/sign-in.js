import { storeToken } from "../api.js";
import { Notice } from "../components/common.js";
import { useTitle } from "../route.js";
import { html, useEffect, useRef } from "../view.js";

export function SignInPage({ errorMessage, onSignIn }) {
  const inputRef = useRef(null);
  useTitle("Sign in");
  useEffect(() => inputRef.current.focus(), [errorMessage]);
  function handleSubmit(event) {
    event.preventDefault();
    storeToken(inputRef.current.value.trim());
    onSignIn();
  }
  return html`
    <main><form class="card stack sign-in" onSubmit=${handleSubmit}>
      <div class="row"><img src="static/logo.svg" width="34" height="34" alt="" /><h1>Sign in to Rackline</h1></div>
      <p class="muted">You have the same permissions here as with kubectl. The token stays in this tab.</p>
      <label>Token<input ref=${inputRef} type="password" required autocomplete="off" pattern="\\s*[!-~]+\\s*" /></label>
      ${errorMessage && html`<${Notice}>${errorMessage}<//>`}
      <button class="primary">Sign in</button>
      <p class="muted small">
        Get one with <code>kubectl create token ACCOUNT</code>, or run <code>rackline dashboard</code> to use your
        kubeconfig. If a command printed a key beside this address, enter that.
      </p>
    </form></main>`;
}
