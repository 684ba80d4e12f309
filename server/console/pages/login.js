// The form that a user without a session gets in place of any page.

import { post } from "../api.js";
import { h, update } from "../dom.js";

/** Fills `main`, and loads the console again once the user is in. @param {HTMLElement} main */
export function showLogin(main) {
  const field = (label, props) =>
    h("label", h("span.muted", label), h("input", { required: true, ...props }));
  const draw = (failure) =>
    update(
      main,
      h(
        "form.card.login",
        { onsubmit },
        h("h1", "Log in"),
        h("p.muted", "Use the credentials of a Kafka client. You will see what its ACLs allow."),
        field("User", {
          name: "user",
          autocomplete: "username",
          autocapitalize: "none",
          spellcheck: "false",
        }),
        field("Password", { name: "password", type: "password", autocomplete: "current-password" }),
        h("p.failure", { role: "status" }, failure),
        h("button.primary", { type: "submit" }, "Log in"),
      ),
    );
  async function onsubmit(event) {
    event.preventDefault();
    draw(null);
    try {
      await post("login", Object.fromEntries(new FormData(event.target)));
      location.reload();
    } catch ({ message }) {
      draw(`${message[0].toUpperCase()}${message.slice(1)}.`);
    }
  }
  document.title = "Log in · Penstock";
  document.body.className = "logged-out";
  main.replaceChildren();
  main.removeAttribute("aria-busy");
  draw(null);
  main.querySelector("input").focus();
}
